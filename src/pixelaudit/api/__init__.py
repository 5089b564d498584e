"""The calls behind `import pixelaudit` and the command line."""

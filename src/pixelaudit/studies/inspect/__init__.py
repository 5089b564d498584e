"""What an attack did to the pixels, and whether it was set up soundly."""

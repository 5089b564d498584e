"""What defences and detectors achieve against a run's attacks."""

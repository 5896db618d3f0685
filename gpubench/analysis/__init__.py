"""Pure functions of measurements and stored results."""

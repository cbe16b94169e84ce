"""`KernelMachine`, and the fitting, prediction and calibration shared by the estimators."""

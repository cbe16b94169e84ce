"""Support vector machines, solved by sequential minimal optimization (SMO)."""

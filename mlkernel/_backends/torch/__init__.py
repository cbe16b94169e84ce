"""The torch back end, on a GPU or the CPU. It is imported only if a device requests it."""

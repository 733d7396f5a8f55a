"""Helpers with no knowledge of OOD detection: devices, imports, linear algebra, progress bars and signals."""

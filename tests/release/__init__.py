"""What release 0.1.0 offered and saved. `record.py` wrote these files, which never change."""

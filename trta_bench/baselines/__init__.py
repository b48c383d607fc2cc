"""The papers' comparison methods, one self-contained file each."""

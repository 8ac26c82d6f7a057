"""TOF-like scans, rendered from vessel trees over real heads. They train the vessel starter, and test it."""

"""Setting up and looking after an installation: targets, the doctor, upgrades, import, sharing."""

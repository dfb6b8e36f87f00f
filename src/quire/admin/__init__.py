"""Set-up and maintenance: targets, the doctor, upgrades, import and sharing."""

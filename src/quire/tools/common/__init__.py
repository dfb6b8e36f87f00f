"""Code that several tools share. No tool is looked for here."""

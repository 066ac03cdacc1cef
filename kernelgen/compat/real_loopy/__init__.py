"""Running the programs that loopy itself has built. Importing a module of this package imports loopy."""

"""The parts of the screen. They draw `rich.text.Text`, which is never parsed as markup."""

"""The open training step: its events, its record, the engines that fire them, and `Handler`."""

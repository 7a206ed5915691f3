"""What importers of other frameworks' graphs share: their ops, on their axes, as our layers."""

"""Ops, their shape and length rules, and their fusion into steps. Nothing here touches a device."""

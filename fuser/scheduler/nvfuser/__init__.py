"""Helpers for hand schedules, in nvFuser's vocabulary. No automatic schedule uses them."""

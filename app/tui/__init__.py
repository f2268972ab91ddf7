"""The terminal app. Outside text reaches a widget only as `Text` or with markup off."""

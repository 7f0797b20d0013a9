"""Writes the grammar of a JSON Schema: document, then meaning (as shapes), then grammar.

llguidance has a translator of its own, but its ranges of numbers are inexact, it has no negation,
and it skips what it does not know. Its Lark dialect has what an exact one needs.
"""

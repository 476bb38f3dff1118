"""The pack format, as formats/SPEC.md defines it."""

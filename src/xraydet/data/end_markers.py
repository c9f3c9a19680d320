"""The bytes with which a complete JPEG or PNG stream ends."""

JPEG_END_MARKER = b"\xff\xd9"
PNG_END_MARKER = b"IEND\xaeB`\x82"

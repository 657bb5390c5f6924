"""Images and video: sizes from headers, and pixels as uint8."""

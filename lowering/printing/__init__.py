"""What printers share, whatever their language."""

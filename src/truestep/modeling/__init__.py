"""What samplers, teachers and engines share."""

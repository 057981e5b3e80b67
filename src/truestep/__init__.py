"""Post-train language and vision-language models on their own samples."""

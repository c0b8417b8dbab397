name: arctan
normalize: true

"""The compiled programs, and the step that they share: process, mask, pick, advance."""

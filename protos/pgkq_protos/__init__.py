"""What the parts of pgkq share: messages, episodes, settings and the environment spec."""

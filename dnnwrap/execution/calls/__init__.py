"""The ways to call a program. Each checks its arrays and says which plans to run."""

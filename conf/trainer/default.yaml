# The arguments of lightning.Trainer. They are declared in trainer/config/schema.py.
defaults:
  - /shoal_trainer_defaults@_here_

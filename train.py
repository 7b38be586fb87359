"""Trains a model. `python train.py --help` lists the options."""

from shoal.trainer.cli import train

if __name__ == "__main__":
    train()

# Each entry is a Lightning callback, as in early_stopping.yaml.
{}

csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${run_dir}
  name: ""
  version: ""

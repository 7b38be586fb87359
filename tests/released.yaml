# What the manual of release 01f22cb shows: README.md, docs/ but for architecture.md, examples/ and
# conf/. Later releases keep all of it. Add what a new release's manual shows, and nothing else.
# `sync_bn` was off by default; CHANGELOG.md has the upgrade step.
signatures:
  shoal.models.AutoCausalLM: (name=None, dropout=None, pretrained=True, vocab_size=None, max_len=None)
  shoal.models.AutoImageClassifier: (name=None, dropout=None, pretrained=True, num_classes=None, class_names=None)
  shoal.models.EfficientNet: (num_classes, variant='b0', dropout=None, drop_path=0.2)
  shoal.models.HFCausalLM: (name=None, dropout=None, pretrained=True, vocab_size=None, max_len=None)
  shoal.models.MobileNetV2: (num_classes, dropout=0.2, drop_path=0.0)
  shoal.models.TransformerLM: (vocab_size, max_len=None, layers=4, dim=128, heads=4, ffn=None, dropout=0.0, tie_embeddings=False, norm='pre', activation='gelu', positions='learned')
  shoal.models.UNet: (num_classes, width=16, depth=3, convs=2, channels=3)
  shoal.strategies.DataParallelStrategy: (chunks=1, checkpoint='never', sync_bn=True, sync_bn_group_size=None, *, blocks=None, shard='none', reduce='allreduce', compile=False)
  shoal.strategies.DataParallelStrategy.local_state_dict: (self)
  shoal.strategies.Herring: (process_group=None, servers='per_device', ranks_per_machine=None, wire_dtype=None, *, slice_bytes=None)
  shoal.strategies.Herring.all_reduce: (self, tensor)
  shoal.strategies.HerringServers: (host, port, count)
  shoal.strategies.HerringServers.close: (self)
  shoal.strategies.HerringServers.serve: (self, index)
  shoal.strategies.PipelineStrategy: (chunks=None, checkpoint='never', schedule='auto', balance='auto', stages=None, *, blocks=None, shard='none', reduce='allreduce', sync_bn=True, sync_bn_group_size=None, fixed_shapes=True, compile=False)
  shoal.strategies.PipelineStrategy.local_state_dict: (self)
  shoal.strategies.ShoalError: ''
  shoal.strategies.SingleStrategy: (chunks=1, checkpoint='never', *, blocks=None, compile=False)
  shoal.strategies.SingleStrategy.local_state_dict: (self)
  shoal.strategies.SyncBatchNormPlugin: ()
  shoal.strategies.build_deferred: (factory, seed=0)
  shoal.strategies.convert_sync_batchnorm: (model)
  shoal.strategies.herring_hook: (state, bucket)
  shoal.strategies.revert_sync_batchnorm: (model)
  shoal.strategies.verify: (module, train_dataloaders=None, val_dataloaders=None, *, strategy, datamodule=None, steps=3, tolerance=None, against='auto', float64=True, **trainer_arguments)
  shoal.train: (overrides=())
  shoal.trainer.checkpoints.load_weights: (run)
  shoal.trainer.data.chat.source.load_chat: (path=None, val_path=None, tokenizer='bytes', template=None, seq_len=1024, pack=False, encoding=None, cache_dir=None, val_fraction=0.1, seed=0)
  shoal.trainer.data.fashion_mnist.load_fashion_mnist: (path=None, image_size=32, augment=False, url=None, cache_dir=None)
  shoal.trainer.data.image_folder.load_image_folder: (path=None, val_path=None, image_size=224, augment=True, min_crop=0.08, flip=True, max_pixels=120000000, check=True, cache_dir=None, val_fraction=0.1, seed=0, processor=None)
  shoal.trainer.data.shapes.scenes: (image_size=48, samples=4800, val_samples=200, seed=0)
  shoal.trainer.data.shapes.shapes: (image_size=32, samples=4800, val_samples=400, seed=0)
  shoal.trainer.data.synthetic.synthetic_images: (num_classes=1000, image_size=224, samples=100000, val_samples=64, seed=0)
  shoal.trainer.data.synthetic.synthetic_tokens: (vocab_size=10000, seq_len=128, samples=100000, val_samples=64, seed=0)
  shoal.trainer.data.text.load_text: (path=None, val_path=None, tokenizer='bytes', seq_len=128, field='text', encoding=None, cache_dir=None, val_fraction=0.1)
  shoal.trainer.schedulers.constant: (optimizer, warmup_steps=0)
  shoal.trainer.schedulers.cosine: (optimizer, total_steps, warmup_steps=None, final_share=0.1)
  shoal.trainer.sweeps.jobs.NoteFolder: ()
  shoal.trainer.tasks.Classification: (label_smoothing=0.0, mixup=None)
  shoal.trainer.tasks.LanguageModel: (label_smoothing=None, fuse_head=None)
  shoal.trainer.tasks.Regression: ()
  shoal.trainer.tasks.Segmentation: ()
keys:
  data.batch_size: 32
  data.val_batch_size: null
  data.num_workers: 0
  data.shuffle: true
  data.drop_last: false
  data.val_fraction: 0.1
  data._target_: shoal.trainer.data.text.load_text
  data.path: null
  data.val_path: null
  data.tokenizer: bytes
  data.seq_len: 128
  data.field: text
  data.encoding: null
  data.cache_dir: null
  strategy.stages: null
  strategy.balance: auto
  strategy.blocks: null
  strategy.shard: none
  strategy.fixed_shapes: true
  strategy.sync_bn: true
  strategy.sync_bn_group_size: null
  strategy.reduce: allreduce
  strategy.servers: per_device
  strategy.server_nodes: null
  strategy.ranks_per_machine: null
  strategy.wire_dtype: null
  strategy.timeout_s: 1800
  strategy.name: single
  freeze: null
  lora.rank: null
  lora.alpha: null
  lora.dropout: 0.0
  lora.targets: null
  lora.also_train: null
  param_groups: null
  decay_norms_and_biases: true
  monitor: val_loss
  monitor_mode: auto
  chunks: null
  checkpoint: never
  schedule: auto
  compile: false
  memory_limit: null
  plan.link: null
  plan.latency_s: null
  plan.seconds: null
  plan.top: 10
  plan.file: null
  verify.steps: 3
  verify.tolerance: null
  verify.against: auto
  verify.float64: true
  matmul_precision: highest
  peak_flops: null
  timeline: false
  timeline_steps: 3
  objective: null
  seed: 0
  run_dir: runs/${oc.env:SHOAL_RUN_NAME,${now:%Y-%m-%d_%H-%M-%S}}
  save_every_n_steps: 1000
  keep_checkpoints: 3
  save_in_background: true
  save_retry_s: 60
  resume: null
  init_from: null
  in_process: false
  trust_checkpoint: false
  task._target_: shoal.trainer.tasks.LanguageModel
  task.label_smoothing: null
  task.fuse_head: null
  model._target_: shoal.models.TransformerLM
  model.vocab_size: null
  model.max_len: null
  model.layers: 4
  model.dim: 128
  model.heads: 4
  model.ffn: null
  model.dropout: 0.0
  model.tie_embeddings: false
  model.norm: pre
  model.activation: gelu
  model.positions: learned
  optimizer._target_: torch.optim.AdamW
  optimizer.lr: 0.003
  optimizer.betas:
  - 0.9
  - 0.95
  optimizer.eps: 1.0e-08
  optimizer.weight_decay: 0.01
  optimizer.fused: true
  scheduler._target_: shoal.trainer.schedulers.cosine
  scheduler.warmup_steps: null
  scheduler.final_share: 0.1
  trainer.accelerator: auto
  trainer.devices: auto
  trainer.num_nodes: 1
  trainer.precision: 32-true
  trainer.max_steps: null
  trainer.max_epochs: null
  trainer.max_time: null
  trainer.min_steps: null
  trainer.min_epochs: null
  trainer.accumulate_grad_batches: 1
  trainer.gradient_clip_val: null
  trainer.gradient_clip_algorithm: norm
  trainer.val_check_interval: null
  trainer.check_val_every_n_epoch: 1
  trainer.num_sanity_val_steps: 0
  trainer.limit_train_batches: null
  trainer.limit_val_batches: null
  trainer.log_every_n_steps: 10
  trainer.enable_progress_bar: true
  trainer.fast_dev_run: false
  trainer.deterministic: null
  trainer.benchmark: null
  trainer.detect_anomaly: false
  trainer.inference_mode: true
  trainer.profiler: null
  logger.tensorboard._target_: lightning.pytorch.loggers.TensorBoardLogger
  logger.tensorboard.name: ''
  logger.tensorboard.version: ''
  logger.tensorboard.default_hp_metric: false
options:
  callbacks=early_stopping:
    callbacks.early_stopping._target_: lightning.pytorch.callbacks.EarlyStopping
    callbacks.early_stopping.monitor: ${oc.select:monitor,val_loss}
    callbacks.early_stopping.mode: ${shoal.monitor_mode:${.monitor},${oc.select:monitor_mode,auto}}
    callbacks.early_stopping.patience: 3
    callbacks.early_stopping.min_delta: 0.0
    callbacks.early_stopping.check_on_train_epoch_end: false
  callbacks=ema:
    callbacks.ema._target_: lightning.pytorch.callbacks.EMAWeightAveraging
    callbacks.ema.decay: 0.999
  callbacks=none: {}
  data=chat:
    data.batch_size: 8
    data._target_: shoal.trainer.data.chat.source.load_chat
    data.template: null
    data.seq_len: 1024
    data.pack: false
  data=fashion_mnist:
    data._target_: shoal.trainer.data.fashion_mnist.load_fashion_mnist
    data.image_size: 32
    data.augment: false
    data.url: null
  data=image_folder:
    data._target_: shoal.trainer.data.image_folder.load_image_folder
    data.image_size: 224
    data.augment: true
    data.min_crop: 0.08
    data.flip: true
    data.max_pixels: 120000000
    data.check: true
    data.processor: null
  data=segmentation:
    data._target_: shoal.trainer.data.shapes.scenes
    data.image_size: 48
    data.samples: 4800
    data.val_samples: 200
  data=shapes:
    data._target_: shoal.trainer.data.shapes.shapes
    data.image_size: 32
    data.samples: 4800
    data.val_samples: 400
  data=synthetic_images:
    data._target_: shoal.trainer.data.synthetic.synthetic_images
    data.num_classes: 1000
    data.image_size: 224
    data.samples: 100000
    data.val_samples: 64
  data=synthetic_tokens:
    data._target_: shoal.trainer.data.synthetic.synthetic_tokens
    data.vocab_size: 10000
    data.samples: 100000
    data.val_samples: 64
  data=text: {}
  experiment=bench_lm:
    data._target_: shoal.trainer.data.synthetic.synthetic_tokens
    data.vocab_size: 10000
    data.samples: 640
    data.val_samples: 64
    model.layers: 8
    model.dim: 256
    model.ffn: 1024
    optimizer.lr: 0.001
    trainer.limit_val_batches: 0
  experiment=fashion_mnist:
    data.batch_size: 64
    data.val_batch_size: 500
    data._target_: shoal.trainer.data.fashion_mnist.load_fashion_mnist
    data.image_size: 32
    data.augment: false
    data.url: null
    task._target_: shoal.trainer.tasks.Classification
    task.label_smoothing: 0.0
    task.mixup: null
    model._target_: shoal.models.EfficientNet
    model.num_classes: null
    model.variant: b0
    model.drop_path: 0.0
    scheduler.final_share: 0.0
    trainer.max_epochs: 1
  experiment=pipe_293m:
    data.batch_size: 8
    data._target_: shoal.trainer.data.synthetic.synthetic_tokens
    data.vocab_size: 10000
    data.seq_len: 1024
    data.samples: 100000
    data.val_samples: 64
    strategy.name: pipe
    chunks: 4
    model.layers: 10
    model.dim: 2048
    model.heads: 32
    model.ffn: 2048
    model.norm: post
    model.activation: relu
    model.positions: sinusoidal
    optimizer._target_: torch.optim.Adam
    optimizer.lr: 0.01
    optimizer.betas:
    - 0.9
    - 0.999
    optimizer.weight_decay: 0.0
    scheduler._target_: shoal.trainer.schedulers.constant
    scheduler.warmup_steps: 0
    trainer.gradient_clip_val: 0.05
    trainer.gradient_clip_algorithm: value
    trainer.limit_val_batches: 0
    trainer.log_every_n_steps: 1
  logger=csv:
    logger.csv._target_: lightning.pytorch.loggers.CSVLogger
    logger.csv.name: ''
    logger.csv.version: ''
  logger=mlflow:
    logger.mlflow._target_: lightning.pytorch.loggers.MLFlowLogger
    logger.mlflow.experiment_name: shoal
    logger.mlflow.run_name: null
    logger.mlflow.tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,'sqlite:///mlflow.db'}
  logger=none: {}
  logger=tensorboard: {}
  logger=wandb:
    logger.wandb._target_: lightning.pytorch.loggers.WandbLogger
    logger.wandb.project: shoal
    logger.wandb.name: null
    logger.wandb.offline: false
  model=efficientnet:
    data._target_: shoal.trainer.data.shapes.shapes
    data.image_size: 32
    data.samples: 4800
    data.val_samples: 400
    task._target_: shoal.trainer.tasks.Classification
    task.label_smoothing: 0.0
    task.mixup: null
    model._target_: shoal.models.EfficientNet
    model.num_classes: null
    model.variant: b0
    model.dropout: null
    model.drop_path: 0.2
  model=hf_causal_lm:
    model._target_: shoal.models.AutoCausalLM
    model.name: null
    model.dropout: null
    model.pretrained: true
  model=hf_image_classifier:
    data._target_: shoal.trainer.data.shapes.shapes
    data.image_size: 32
    data.samples: 4800
    data.val_samples: 400
    task._target_: shoal.trainer.tasks.Classification
    task.label_smoothing: 0.0
    task.mixup: null
    model._target_: shoal.models.AutoImageClassifier
    model.name: null
    model.num_classes: null
    model.dropout: null
    model.pretrained: true
  model=mobilenet_v2:
    data._target_: shoal.trainer.data.shapes.shapes
    data.image_size: 32
    data.samples: 4800
    data.val_samples: 400
    task._target_: shoal.trainer.tasks.Classification
    task.label_smoothing: 0.0
    task.mixup: null
    model._target_: shoal.models.MobileNetV2
    model.num_classes: null
    model.dropout: 0.2
    model.drop_path: 0.0
  model=transformer: {}
  model=unet:
    data._target_: shoal.trainer.data.shapes.scenes
    data.image_size: 48
    data.samples: 4800
    data.val_samples: 200
    task._target_: shoal.trainer.tasks.Segmentation
    model._target_: shoal.models.UNet
    model.num_classes: null
    model.width: 16
    model.depth: 3
    model.convs: 2
    model.channels: 3
  optimizer=adam:
    optimizer._target_: torch.optim.Adam
    optimizer.betas:
    - 0.9
    - 0.999
    optimizer.weight_decay: 0.0
  optimizer=adamw: {}
  optimizer=sgd:
    optimizer._target_: torch.optim.SGD
    optimizer.lr: 0.1
    optimizer.momentum: 0.9
    optimizer.nesterov: false
    optimizer.weight_decay: 0.0
  scheduler=constant:
    scheduler._target_: shoal.trainer.schedulers.constant
    scheduler.warmup_steps: 0
  scheduler=cosine: {}
  scheduler=one_cycle:
    scheduler._target_: torch.optim.lr_scheduler.OneCycleLR
    scheduler.pct_start: 0.3
  scheduler=plateau:
    scheduler._target_: torch.optim.lr_scheduler.ReduceLROnPlateau
    scheduler.factor: 0.1
    scheduler.patience: 10
  scheduler=step:
    scheduler._target_: torch.optim.lr_scheduler.StepLR
    scheduler.interval: epoch
    scheduler.step_size: 10
    scheduler.gamma: 0.1
  strategy=auto:
    strategy.name: auto
  strategy=ddp:
    strategy.name: ddp
  strategy=ddp_herring:
    strategy.reduce: herring
    strategy.name: ddp_herring
  strategy=ddp_syncbn:
    strategy.sync_bn: true
    strategy.name: ddp_syncbn
  strategy=fsdp:
    strategy.shard: all
    strategy.name: fsdp
  strategy=pipe:
    strategy.name: pipe
  strategy=single: {}
  task=classification:
    task._target_: shoal.trainer.tasks.Classification
    task.label_smoothing: 0.0
    task.mixup: null
  task=language_model: {}
  task=regression:
    task._target_: shoal.trainer.tasks.Regression
  task=segmentation:
    task._target_: shoal.trainer.tasks.Segmentation
  trainer=default: {}

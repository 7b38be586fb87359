defaults:
  - default

app_name: shoal train
template: |-
  Trains one model under the strategy of your choice. `python train.py` and `shoal train` are the same.

    shoal train strategy=pipe chunks=8                      a language model, in a pipeline
    shoal train model=efficientnet strategy=ddp_syncbn      an image classifier, on replicas
    shoal train data.path=books/ trainer.max_steps=5000     on your own text
    shoal train -m strategy=pipe chunks=2,4,8               a sweep, with a table and a report
    shoal train strategy=pipe timeline=true                 see where each rank waits
    shoal plan model=unet memory_limit=2GiB                 predict which split is best
    shoal train resume=runs/RUN strategy=ddp                continue a run, under any strategy
    shoal train experiment=bench_lm --cfg job               print a config without running it

  Strategies (strategy=NAME)
    single         one device
    pipe           pipeline parallelism: a part of the model on each device
    ddp            data parallelism: a part of the batch on each device
    ddp_syncbn     the same, with BatchNorm over the whole batch
    ddp_herring    the same, for a slow link between machines
    fsdp           data parallelism with a shard of every weight on each device
    auto           whichever the planner predicts to be fastest, within memory_limit

  Several machines
    torchrun --nnodes 2 ... --no-python shoal train strategy=ddp_herring    or srun shoal train ...

  Your own model, task and data
    model._target_=models.Net +model.width=64    any class or function, from this folder too
    A folder ./conf with groups like those below is found by itself; --config-dir names another.

  Groups (group=option)
  $APP_CONFIG_GROUPS
  Keys (key=value, as in model.dim=256)
  ${shoal.described_config:}

  A run leaves config.yaml, summary.json, train.log, TensorBoard events and checkpoints in run_dir.
  --hydra-help lists Hydra's own flags.

# rtaw_errnet.yml as one file, with comments and one `root` per set: the paper's router (RTAW) over three
# frozen ERRNet experts. docs/options.md lists every option.

# general settings
name: rtaw_errnet_annotated  # writes experiments/<name>/; the same command again resumes
model_type: AdanecRouterModel  # or AdanecExpertModel, AdanecClassifierModel, AdanecTestModel
num_gpu: auto  # GPUs per process; use torchrun for several
manual_seed: 0  # fixes the initial weights and every sample
data_root: '{{$ADANEC_DATA:datasets}}'  # $data_root in paths; here from the environment
output_root: .  # $output_root in paths
vgg: ~  # torchvision's VGG-19 file; ~ downloads it
short_side: 512  # the working size of `adanec remove` for the result

# dataset locations; each set is one domain, unless it has a `domain`
sets:
  syn_ceil:
    root: $data_root/VOCdevkit/VOC2012/JPEGImages  # a directory or an LMDB
    names: $data_root/train/VOC2012_224_train_png.txt  # only these images
    layout: photos  # detected from the file names if omitted
    centre_crop: 224
    synthesis: ceil  # lq is synthesized from two photos
  unaligned:
    root: $data_root/unaligned_train250
    exclude: $options/lists/unaligned_tests.txt
    aligned: false  # gt is not registered to lq, so only the loss's `unaligned` terms apply
  real89:
    root: $data_root/real
    exclude: $options/lists/real20.txt  # the test images

# dataset and data loader settings
datasets:
  train:
    mix: {syn_ceil: 1, unaligned: 1, real89: 1}  # sampling ratios
    short_side: [224, 448]  # random resize, before the crop
    crop: 224  # BasicSR's gt_size
    flip: true  # BasicSR's use_hflip
    batch_size_per_gpu: 1
    num_worker_per_gpu: auto
  # val_<set> and test_<set> are scored, as in:
  # val_real20: {protocol: errnet}

# network structures
router:
  type: RTAW
experts:  # domain -> model file or published checkpoint; each file describes its own network_g
  syn_ceil: $output_root/experiments/expert_errnet_syn_ceil/models/final.safetensors
  unaligned: $output_root/experiments/expert_errnet_unaligned/models/final.safetensors
  real89: $output_root/experiments/expert_errnet_real89/models/final.safetensors
network_d:
  type: ERRNetDiscriminator

# path
path:
  pretrain_network_g: ~  # a model whose router initializes this one
  resume_state: ~  # by default the newest state of this run

# training settings
train:
  total_iter: 159640  # 20 epochs of 7,982 samples
  optim_g: {type: Adam, lr: 1e-4, betas: [0.9, 0.999], weight_decay: 0}
  optim_d: {type: Adam, lr: 1e-4}
  lr_steps: [[39910, 0.5], [79820, 0.1]]  # [after this iteration, factor of lr]
  warmup_iter: -1  # no warm-up
  ema_decay: 0  # no EMA
  bf16: true  # autocast on a GPU

  # losses
  loss: {type: ERRNetLoss}  # on the fused output; any loss against the ground truth, or a weighted list
  gan: {type: relativistic, weight: 0.01}
  ide_weight: 0.1  # the in-domain expert (IDE) loss: cross-entropy against the sample's domain
  leave_out: true  # a sample's own expert is left out of the fusion

# validation settings
val:
  val_freq: 5000
  metric: psnr  # selects models/best.safetensors
  save_img: false

# logging settings
logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  keep_checkpoints: 3
  use_tb_logger: true
  wandb: ~

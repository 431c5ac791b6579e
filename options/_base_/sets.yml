# The public sets. Each `root` lists the all-in-one bundle's place and the set's own download.
data_root: '{{$ADANEC_DATA:datasets}}'

sets:
  syn_ceil: &voc
    root: [$data_root/train/VOCdevkit/VOC2012/PNGImages, $data_root/VOCdevkit/VOC2012/JPEGImages]
    names: $data_root/train/VOC2012_224_train_png.txt
    layout: photos
    centre_crop: 224
    synthesis: ceil
    origin: Get PASCAL VOC 2012, and the list of its 15,287 names from github.com/Vandermode/ERRNet.
  syn_dsrnet: {<<: *voc, synthesis: dsrnet}
  syn_dsit: {<<: *voc, synthesis: dsit}
  syn_rdnet: {<<: *voc, synthesis: rdnet}
  syn_zhang:
    root: [$data_root/synthetic, $data_root/reflection]
    layout: [layers, pools]
    synthesis: zhang
    origin: Get the synthetic set from github.com/ceciliavision/perceptual-reflection-removal.
  unaligned:
    root:
      - $data_root/unaligned/unaligned_train250
      - $data_root/unaligned/DSLR/unaligned_train250
      - $data_root/unaligned
      - $data_root/unaligned_train250
      - $data_root/DSLR/unaligned_train250
    exclude: $options/lists/unaligned_tests.txt
    aligned: false
    origin: Get the 250 unaligned DSLR pairs from github.com/Vandermode/ERRNet.
  real89:
    root: [$data_root/train/real, $data_root/real]
    exclude: $options/lists/real20.txt
    origin: &berkeley Get the real set from github.com/ceciliavision/perceptual-reflection-removal.
  nature200:
    root: [$data_root/train/nature, $data_root/nature, $data_root/reflection]
    layout: [nature_train, layers]
    origin: &nature Get Nature from github.com/JHL-HUST/IBCLN.
  real20:
    root: [$data_root/real, $data_root/test/real20_420]
    names: $options/lists/real20.txt
    origin: *berkeley
  nature20:
    root: [$data_root/test/Nature, $data_root/nature, $data_root/reflection]
    layout: [nature_test, layers]
    origin: *nature
  wild:
    root: [$data_root/test/SIR2/WildSceneDataset, $data_root/WildSceneDataset/withgt, $data_root/SIR2/Wildscene]
    origin: &sir2 Get SIR² from sir2data.github.io.
  solid:
    root: [$data_root/test/SIR2/SolidObjectDataset, $data_root/SolidObjectDataset, $data_root/SIR2/SolidObjectDataset]
    origin: *sir2
  postcard:
    root: [$data_root/test/SIR2/PostcardDataset, $data_root/Postcard Dataset, $data_root/SIR2/Postcard Dataset]
    origin: *sir2

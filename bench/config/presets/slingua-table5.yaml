# Table 5 of Wang et al., ICASSP 2023: singing alone, and singing with speech.
#   lidbench sweep slingua-table5 data=SLINGUA speech=VOXLINGUA107
# VoxLingua107's official development set is the split `speech_test`.
# slingua-table3.yaml states the points that the paper leaves open.
task: ulid
upstream: [fbank, wavlm-large]
layers: last
train: {epochs: 10}
include:
  - {task: slid, speech: null}
out: runs/slingua

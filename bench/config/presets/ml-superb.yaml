# The whole ML-SUPERB suite by its official recipe: 16 runs a track for each upstream and for FBANK.
#   lidbench sweep ml-superb data=RELEASE upstream=mhubert-147
task: [ml-superb-lid-10min, ml-superb-asr-10min, ml-superb-asr-lid-10min,
  ml-superb-lid-1h, ml-superb-asr-1h, ml-superb-asr-lid-1h]
include:
  - task: &mono [ml-superb-mono-10min, ml-superb-mono-1h]
    mono: &runs [eng1, eng2, eng3, fra1, fra2, deu1, deu2, rus, swa, swe, jpn, cmn, xty]
  - {upstream: fbank-mlsuperb}
  - {upstream: fbank-mlsuperb, task: *mono, mono: *runs}
out: runs/ml-superb

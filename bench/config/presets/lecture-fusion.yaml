# The fusion table of Abad's introduction to language recognition: phonotactic systems, i-vectors on
# MFCC and on PLLR, and their fusions.
#   lidbench sweep lecture-fusion data=CORPUS
# Its four phone recognisers are not public; two open ones stand in for them.
head_options: {gaussians: 1024, dimensions: 400}
include:
  - {upstream: &recognisers [wav2vec2-base-960h-pllr, xlsr-53-phones-pllr], head: prlm}
  - {upstream: mfcc-sdc, head: ivector, head_options.classifier: gaussian}
  - {upstream: *recognisers, head: ivector, head_options.classifier: gaussian, pca: 40}
fuse:
  - {head: prlm}                                # I
  - {upstream: *recognisers, head: ivector}     # III
  - [{head: prlm}, {upstream: mfcc-sdc}]        # I + II
  - {head: ivector}                             # II + III
out: runs/lecture

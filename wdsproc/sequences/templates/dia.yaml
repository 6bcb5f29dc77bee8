kind: frames
codecs: [dac]
sample_rate: 44100
codebook_size: 1024
delays: [0, 8, 9, 10, 11, 12, 13, 14, 15]
bos: 1026
eos: 1024
pad: 1025
codebooks_first: [labels]
bytes: {"[S1]": 1, "[S2]": 2}
speakers: ["[S1] ", "[S2] "]
max_length: 3072
max_text_length: 1024

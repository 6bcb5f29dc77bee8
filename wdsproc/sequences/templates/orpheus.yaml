codecs: [snac]
codebooks: 7
codebook_size: 4096
expects: {128000: <|begin_of_text|>, 128009: <|eot_id|>}
first_id: 128256
# 1 and 2 enclose the speech, 3 and 4 the human's turn, 5 and 6 the model's.
markers: [<custom_token_0>, <custom_token_1>, <custom_token_2>, <custom_token_3>, <custom_token_4>,
  <custom_token_5>, <custom_token_6>, <custom_token_7>, <custom_token_8>, <custom_token_9>]
code: <custom_token_{n}>
pad: <custom_token_7>
text: ["{speaker}: {text}", "{text}"]
drop_repeats: true
row: [<custom_token_3>, bos, text, 128009, <custom_token_4>, <custom_token_5>, <custom_token_1>, audio,
  <custom_token_2>, <custom_token_6>]

"""Writes an untrained BERT of one small layer to a folder, as a KerasHub preset."""

import sys

if __name__ == "__main__":
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)  # from some weights, float32 does not learn the spans either
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "which", "is"]
    keras_hub.models.BertTokenizer(vocabulary=words, lowercase=True).save_to_preset(sys.argv[1])
    keras_hub.models.BertBackbone(len(words), 1, 1, 16, 16, 0.0, 32).save_to_preset(sys.argv[1])

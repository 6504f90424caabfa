"""From a trained model to a checked GGUF file and its Modelfile."""

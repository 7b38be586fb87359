"""transformers' models of whole texts: classifiers, encoder-decoders and embedding models."""

import re
from typing import Any, ClassVar, Literal

from shoal.models.huggingface import files, sentence_embeddings
from shoal.models.huggingface.auto import AutoModel, check_length, positions_of, set_classes
from shoal.models.huggingface.sentence_embeddings import Pooling

_USUAL_LENGTH, _LONGEST_DEFAULT = 512, 1024  # of data.seq_len
_PROBLEM_TYPES = {
    "class": "single_label_classification",
    "classes": "multi_label_classification",
    "number": "regression",
}


class _TextModel(AutoModel):
    kept_files: ClassVar[tuple[str, ...]] = files.TOKENIZER_FILES
    modality = "tokens"
    _max_len: int | None

    def _may_lack(self, model: Any, key: str) -> bool:
        return "pooler" in key.split(".")

    def config_defaults(self) -> dict[str, Any]:
        longest = self._longest() or _LONGEST_DEFAULT
        limit = {"data.seq_len": min(longest, _USUAL_LENGTH)} if longest < _LONGEST_DEFAULT else {}
        return {"data.tokenizer": self.name, **limit}

    def _longest(self) -> int | None:
        """RoBERTa and its kind count their positions from after the padding token."""
        tables = (m for n, m in self.model.named_modules() if n.endswith("position_embeddings"))
        padding, positions = (
            getattr(next(tables, None), "padding_idx", None),
            positions_of(self.model.config),
        )
        return positions and positions - (0 if padding is None else padding + 1)

    def _build(self, *arguments: Any) -> Any:
        model = super()._build(*arguments)
        check_length(self._longest(), self.name, self._max_len)
        return model


class AutoTextClassifier(_TextModel):
    """Gives what `AutoModelForSequenceClassification` would, in float32 and in train mode.

    Its head is new unless the classes are among the model's own, or are as many and only numbered.
    """

    auto_class, option = "AutoModelForSequenceClassification", "hf_text_classifier"
    example = "distilbert/distilbert-base-uncased"
    _labels: tuple[int | None, list[str] | None, str | None, int | None]

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        num_classes: int | None = None,
        class_names: list[str] | None = None,
        label_type: Literal["class", "classes", "number"] | None = None,
        padding_token: int | None = None,
        max_len: int | None = None,
        revision: str | None = None,
        attention: str | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self.attention, self._max_len = attention, max_len
        self._labels = num_classes, class_names, label_type, padding_token
        return self._build(name, dropout, pretrained, revision)

    def _adapt(self, config: Any) -> bool:
        count, names, label_type, padding = self._labels
        if padding is not None:  # by which a decoder finds a text's last token
            config.pad_token_id = config.get_text_config().pad_token_id = padding
        self._had_head = any(
            each.endswith("SequenceClassification") for each in config.architectures or ()
        )
        own = [config.id2label[i].lower() for i in range(config.num_labels)]
        given = [name.lower() for name in names or ()]
        keeps_names = self._had_head and given == [str(i) for i in range(len(own))]
        is_new = not keeps_names and set_classes(config, count, names) and given != own
        config.problem_type = _PROBLEM_TYPES.get(label_type or "", config.problem_type)
        return is_new and self._had_head

    def _may_lack(self, model: Any, key: str) -> bool:
        is_in_head = not re.match(rf"{model.base_model_prefix}\.", key)
        return super()._may_lack(model, key) or (is_in_head and not self._had_head)


class AutoSeq2SeqLM(_TextModel):
    """Gives the model that `AutoModelForSeq2SeqLM` would, in float32 and in train mode."""

    auto_class, option, example = "AutoModelForSeq2SeqLM", "hf_seq2seq", "google-t5/t5-small"

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        max_len: int | None = None,
        revision: str | None = None,
        attention: str | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self.attention, self._max_len = attention, max_len
        return self._build(name, dropout, pretrained, revision)


class AutoEmbedding(_TextModel):
    """Gives the model that `AutoModel` would, with a method `embed(input_ids, attention_mask)`.

    It pools and normalises as the files of sentence-transformers say, if the model has those.
    """

    auto_class, option = "AutoModel", "hf_embedding"
    example = "sentence-transformers/all-MiniLM-L6-v2"
    kept_files = (*files.TOKENIZER_FILES, sentence_embeddings.PROMPTS_FILE)
    extras = sentence_embeddings.EmbeddingExtras
    _settings: sentence_embeddings.Settings

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        pooling: Pooling | None = None,
        max_len: int | None = None,
        revision: str | None = None,
        attention: str | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self.attention, self._max_len = attention, max_len
        model = self._build(name, dropout, pretrained, revision)
        chosen: dict[str, Any] = {"pooling": pooling, "max_len": max_len}
        model.embedding_settings = self._settings._replace(**{k: v for k, v in chosen.items() if v})
        return model

    def _adapt(self, config: Any) -> bool:
        if config.is_encoder_decoder:
            raise ValueError(
                f"model.name={self.name} has a decoder too. Try an encoder, such as {self.example}."
            )
        self._settings = sentence_embeddings.read_settings(self.source, self.name)
        return False

    def config_defaults(self) -> dict[str, Any]:
        if not (own := self._settings.max_len):
            return super().config_defaults()
        return super().config_defaults() | {"data.seq_len": min(own, self._longest() or own)}

"""With no encoder named, the texts' language chooses it."""

import csv
import json

import pytest

from fastproto.data import example_of
from fastproto.models.encoders import hub
from fastproto.models.encoders.language import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, default_encoder_for

OTHER = {
    "Polish": "Paczka nie dotarła|Zapomniałem hasła|Proszę o fakturę|Karta została odrzucona",
    "German": "Mein Paket ist nicht angekommen|Wo ist meine Bestellung?|Mein Konto ist gesperrt|Bitte neu senden",
    "French": "Mon colis n'est pas arrivé|J'ai oublié mon mot de passe|Mon compte est bloqué|Envoyez la facture",
    "Spanish": "Mi paquete no ha llegado|Olvidé mi contraseña|Mi cuenta está bloqueada|Necesito la factura",
    "Indonesian": "Paket saya belum sampai|Saya lupa kata sandi|Tolong kirim tagihan|Kartu saya ditolak",
    "Russian": "Посылка не пришла|Я забыл пароль",
    "Chinese": "我的包裹还没到|我忘记了密码",
    "Thai": "พัสดุยังไม่มาถึง|ฉันลืมรหัสผ่าน",
    "Hindi": "मेरा पार्सल नहीं आया|मैं पासवर्ड भूल गया",
    "mixed": "Where is my box|I am locked out|Paczka nie dotarła|Zapomniałem hasła|Send me the bill",
}
ENGLISH = {
    "plain": "My box never came|I am locked out|Reset my passcode|Send me the invoice",
    "drugs": "metformin dosage|atorvastatin myalgia|amoxicillin rash|lisinopril cough|tachycardia and dyspnea",
    "servers": "kubectl rollout stuck on kubelet|nginx ingress returns 502|etcd quorum lost|grafana promql timeout",
    "no words": "12 34|:-)",
}


@pytest.fixture(autouse=True)
def tokenizers():
    try:
        hub.tokenizer_of(DEFAULT_ENCODER)
        hub.tokenizer_of(MULTILINGUAL_ENCODER)
    except ValueError as error:
        pytest.skip(str(error))


def chosen_for(texts):
    return default_encoder_for(list(map(example_of, texts)))


@pytest.mark.parametrize("language", OTHER)
def test_another_language_gets_the_multilingual_encoder(language):
    assert chosen_for(OTHER[language].split("|")) == MULTILINGUAL_ENCODER


@pytest.mark.parametrize("kind", ENGLISH)
def test_english_and_its_jargon_keep_the_english_encoder(kind):
    assert chosen_for(ENGLISH[kind].split("|")) == DEFAULT_ENCODER


def test_real_english_keeps_it(shared):
    with (shared / "data/banking77/train.csv").open(encoding="utf-8", newline="") as file:
        banking = [row["text"] for row in csv.DictReader(file)]
    clinc = [text for text, _ in json.loads((shared / "data/clinc150/data_full.json").read_bytes())["train"]]
    relations = json.loads((shared / "data/fewrel/val_pubmed.json").read_bytes()).values()
    terms = [row["h"][0] for rows in relations for row in rows]
    assert set(map(chosen_for, [banking, clinc, terms])) == {DEFAULT_ENCODER}


def test_a_doubt_that_cannot_be_settled_offline_stops_and_plain_english_goes_on(monkeypatch):
    english = hub.tokenizer_of(DEFAULT_ENCODER)

    def only_english(name):
        if name != DEFAULT_ENCODER:
            raise ValueError("it cannot be downloaded")
        return english

    monkeypatch.setattr(hub, "tokenizer_of", only_english)
    assert chosen_for(ENGLISH["plain"].split("|")) == DEFAULT_ENCODER
    with pytest.raises(ValueError, match=r"may not be English.*pass encoder="):
        chosen_for(OTHER["German"].split("|"))

"""What the agent says when a backend has failed, in each language that a known voice speaks."""

from duplex.options import SessionOptions

APOLOGIES = {
    "en": "Sorry, something went wrong. Could you say that again?",
    "de": "Entschuldigung, da ist etwas schiefgegangen. Können Sie das bitte wiederholen?",
    "es": "Perdón, algo ha salido mal. ¿Puede repetirlo?",
    "fr": "Désolé, un problème est survenu. Pouvez-vous répéter ?",
    "hi": "माफ़ कीजिए, कुछ गड़बड़ हो गई। क्या आप फिर से कह सकते हैं?",
    "it": "Mi scusi, qualcosa è andato storto. Può ripetere?",
    "ja": "申し訳ありません、問題が発生しました。もう一度おっしゃっていただけますか？",
    "pl": "Przepraszam, coś poszło nie tak. Proszę powtórzyć.",
    "pt": "Desculpe, algo deu errado. Pode repetir?",
    "sv": "Förlåt, något gick fel. Kan du säga det igen?",
    "zh": "抱歉，出了点问题。请您再说一遍好吗？",
}


def apology_for(options: SessionOptions, language: str | None) -> str:
    return APOLOGIES.get(language or "en", APOLOGIES["en"]) if options.apology is None else options.apology

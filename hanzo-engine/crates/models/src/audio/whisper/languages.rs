//! The names of Whisper's languages, by which fine-tuned models' generation configs often state theirs.

/// Each code with its names, in which an underscore stands for a space.
const NAMES: &str = "af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian
    bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan,valencian cs:czech cy:welsh da:danish de:german el:greek
    en:english es:spanish,castilian et:estonian eu:basque fa:persian fi:finnish fo:faroese fr:french gl:galician
    gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian ht:haitian_creole,haitian hu:hungarian hy:armenian
    id:indonesian is:icelandic it:italian ja:japanese jw:javanese ka:georgian kk:kazakh km:khmer kn:kannada ko:korean
    la:latin lb:luxembourgish,letzeburgesch ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori
    mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar,burmese ne:nepali
    nl:dutch,flemish nn:nynorsk no:norwegian oc:occitan pa:punjabi,panjabi pl:polish ps:pashto,pushto pt:portuguese
    ro:romanian,moldavian,moldovan ru:russian sa:sanskrit sd:sindhi si:sinhala,sinhalese sk:slovak sl:slovenian sn:shona
    so:somali sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen
    tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba yue:cantonese
    zh:chinese,mandarin";

/// The code of a language that is given as a name (`German`), a token (`<|de|>`) or a code.
pub(super) fn language_code(language: &str) -> String {
    let language = code_in_token(language).to_lowercase().replace(' ', "_");
    let mut entries = NAMES.split_whitespace().filter_map(|entry| entry.split_once(':'));
    match entries.find(|(_, names)| names.split(',').any(|name| name == language)) {
        Some((code, _)) => code.to_owned(),
        None => language,
    }
}

/// `de` for `<|de|>`.
pub(super) fn code_in_token(token: &str) -> &str {
    token.trim_matches(['<', '|', '>'])
}

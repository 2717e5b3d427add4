"""Generates Korean diary entries from a seed. A model wrote the sentences."""

import random

NAMES = ["민수", "지아", "서준", "하은", "도윤", "수빈", "예린", "현우", "소희", "태민", "은비", "재석"]
DAYS = ["월요일 아침에", "어제 저녁에", "지난 주말에", "방학 첫날에", "오늘 오후에", "점심을 먹고 나서"]
#: (location, space-separated objects, actions)
LOCATIONS = [
    ("시장", "사과 배추 고등어 떡 두부 감자", ["값을 깎아서 샀다", "장바구니에 담았다", "한 봉지 달라고 했다"]),
    ("도서관", "소설책 잡지 사전 시집 그림책 신문", ["조용히 읽었다", "일주일 동안 빌렸다", "책장에 다시 꽂았다"]),
    ("바닷가", "조개 소라 불가사리 미역 조약돌", ["모래밭에서 주웠다", "바닷물에 씻었다", "파도 속으로 던졌다"]),
    ("식당", "비빔밥 냉면 김치찌개 불고기 만두", ["맛있게 먹었다", "한 그릇 더 시켰다", "조금 남기고 말았다"]),
    ("운동장", "축구공 야구공 원반 농구공", ["힘껏 던졌다", "친구와 주고받았다", "담장 밖으로 넘겼다"]),
    ("텃밭", "상추 고추 호박 토마토 오이", ["정성껏 심었다", "바구니 가득 땄다", "이웃에게 나누어 주었다"]),
    ("동물원", "호랑이 기린 코끼리 원숭이 펭귄", ["한참 구경했다", "사진으로 찍었다", "공책에 그렸다"]),
]
#: (cause, effects)
EVENTS = [
    ("갑자기 비가 쏟아져서", ["우산을 펼쳤다", "처마 밑으로 뛰어갔다"]),
    ("바람이 몹시 차가워서", ["목도리를 둘렀다", "외투 단추를 잠갔다"]),
    ("햇볕이 너무 뜨거워서", ["모자를 썼다", "나무 그늘에서 쉬었다"]),
    ("목이 말라서", ["찬물을 마셨다", "보리차를 한 잔 마셨다"]),
    ("날이 어두워져서", ["집으로 돌아왔다", "손전등을 켰다"]),
    ("다리가 아파서", ["의자에 앉았다", "버스를 기다렸다"]),
]


def add_particle(word, after_consonant, after_vowel):
    return word + (after_consonant if (ord(word[-1]) - ord("가")) % 28 else after_vowel)


def generate_diary_entries(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        name, friend = rng.sample(NAMES, 2)
        subject = add_particle(name, "은", "는")
        sentences = []
        for location, nouns, actions in rng.sample(LOCATIONS, 3):
            noun = rng.choice(nouns.split())
            cause, effects = rng.choice(EVENTS)
            sentences += [
                f"{rng.choice(DAYS)} {subject} {add_particle(friend, '과', '와')} 함께 {location}에 갔다.",
                f"{location}에는 {add_particle(noun, '이', '가')} {rng.choice(['많았다', '있었다', '보였다'])}.",
                f"{subject} {add_particle(noun, '을', '를')} {rng.choice(actions)}.",
                f"그런데 {cause} {add_particle(friend, '은', '는')} {rng.choice(effects)}.",
            ]
        yield " ".join(sentences)

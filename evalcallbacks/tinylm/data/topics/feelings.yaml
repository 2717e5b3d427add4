feelings:
  fields: [event, feeling, sign]
  weight: 2.5
  tellings: |
    {when}{hero} {event}. {who} [was|felt] {very}{feeling}.
    {when}{hero} {event}. {who} [was|felt] {very}{feeling}[ and|, and {he}|. {he}] {sign}.
    {when}{hero} {event}. {who} {sign}.
    {hero} [was|felt] {very}{feeling} because {he} {event}.
    {hero} {sign} because {he} [{event}|was {feeling}].
    when {name} {event}, {he} [felt|was] {feeling}.
    {hero} {event}[, and that|. it|. this] made {him} [feel |]{very}{feeling}.
    {hero} {event}. "i [am|feel] so {feeling}," {he} said.
    {hero} {sign}. {he} was {very}{feeling}.
  facts: |
    got a birthday [{toy}|present|gift|puppy]; happy; [smiled|jumped for joy|clapped {his} hands]
    found {his} lost [{toy}|{pet}]; [happy|glad]; [smiled|hugged it tight]
    [played with {his} friends all day|made a new friend]; happy; [laughed|was smiling]
    got a [big hug|kiss|letter] from {adult}; [happy|loved]; had a big smile
    saw {adult} come home; [happy|glad]; ran to give a hug
    ate {his} favorite [cake|ice cream]; happy; smiled and licked {his} lips
    lost {his} [favorite |][{toy}|{pet}]; sad; [began to cry|cried|was crying]
    [broke {his} best {toy}|saw that {his} {toy} was broken]; [sad|upset]; [started to cry|had tears in {his} eyes]
    dropped {his} ice cream [on the ground|in the dirt]; sad; [cried|wanted to cry]
    saw {his} balloon [pop|fly away]; sad; [cried|was crying]
    [had to say goodbye to {his} friend|heard that {his} best friend moved away]; sad; wiped away a tear
    could not go [to the party|out to play]; [sad|unhappy]; [sighed|frowned]
    [fell down and hurt {his} knee|bumped {his} head]; [sad|hurt]; [cried|was crying]
    [had no friends|was all alone|sat alone and nobody came to play]; [lonely|sad and lonely]; wished for a friend
    heard [loud thunder|a strange noise in the dark|a wolf howl]; [scared|afraid]; [hid under the blanket|began to shake]
    saw a big [spider|snake|bear|monster|shadow]; [scared|afraid|frightened]; [screamed|ran away|hid behind {adult}]
    met a big dog that [barked|growled] at {him}; [scared|afraid]; [ran away|was shaking]
    was [lost in the dark woods|alone in the dark|up too high]; [scared|afraid]; [called for help|held on tight]
    saw {name2} [take|grab|break] {his} {toy}; [angry|mad]; [stamped {his} foot|shouted|yelled]
    saw {name2} knock down {his} [tower|sandcastle]; [angry|mad|cross]; [stomped {his} feet|frowned and shouted]
    was [pushed|teased|called a mean name]; [angry|upset]; [crossed {his} arms|made a fist]
    won [the race|the game|a prize|a gold star]; [proud|happy]; [cheered|held {his} head high]
    [tied {his} shoes|rode {his} bike|read a book|built a tall tower] all by {him}self; proud; showed everyone
    was going to [the zoo|the fair|a party|the beach] [soon|tomorrow]; excited; [could not wait|jumped up and down]
    knew that tomorrow was {his} birthday; excited; could hardly sleep
    [opened the box and a frog jumped out|saw {his} friends jump out and shout]; surprised; [gasped|opened {his} eyes wide]
    [worked hard all day|stayed up late|ran and played for hours]; [tired|sleepy]; [yawned|fell asleep]
    [had to wait a long time|sat inside with nothing to do]; bored; [sighed|looked out the window]
    [had to sing in front of everyone|met many new people|went to a new school]; [shy|nervous]; [looked at {his} feet|blushed]
    [told a lie|broke {adult}'s vase|hit {his} friend]; [sorry|bad|ashamed]; said sorry
    [waited, but {his} {pet} did not come home|heard that {adult} was sick]; worried; kept looking at the door
    saw that {name2} had a nicer {toy}; jealous; wanted one too
    [saw a funny clown|heard a funny joke|was tickled]; [happy|silly]; [laughed|giggled|laughed and laughed]
    [got help from {name2}|was given half of a {treat}]; [thankful|grateful]; said thank you
    saw a [strange|shut] box; curious; [looked inside|wondered what was in it]
    lay in {his} warm bed; [safe|cozy|calm]; closed {his} eyes
    [skipped breakfast|smelled the fresh bread]; hungry; wanted to eat
    ran in the hot sun; [hot and thirsty|thirsty]; wanted a drink
    went out in the snow without a coat; cold; [shivered|began to shiver]
    ate too [much candy|many cookies]; [sick|full]; had a tummy ache
    spun round and round; dizzy; fell over

manners:
  fields: [moment, words]
  weight: 1.5
  tellings: |
    {when}{hero} {moment}. "{words}," {he} said.
    {when}{hero} {moment}[ and|, so {he}|. {he}] said, "{words}."
    when {name} {moment}, {he} [smiled and |]said, "{words}!"
  facts: |
    got a [gift|{treat}] from {name2}; thank you[ very much| so much|]
    heard {name2} say thank you; you are welcome
    [bumped into {name2}|stepped on {name2}'s foot|broke {name2}'s {toy}]; [i am sorry|i'm sorry|sorry]
    heard {name2} say sorry; [it is okay|that's okay|i forgive you]
    wanted [a {treat}|some more]; [may|can] i have [one|some], please
    [woke up|came down for breakfast]; good morning
    [went to bed|turned off the light]; good night[, sweet dreams| and sleep tight|]
    [had to go home|waved at the door]; [goodbye|bye, see you later|see you soon]
    met a new {child2}; [hello|hi], [my name is {name}|nice to meet you|how are you]
    came to {name2}'s birthday party; happy birthday[ to you|]
    heard {name2} sneeze; bless you
    wanted to get past; excuse me
    hugged {adult}; i love you[ too|]
    saw {name2} cry; [don't worry, i will help you|don't be sad|what is wrong]
    [hurt {his} toe|touched the hot pot]; ouch[, that hurts|]
    [tasted the {treat}|took a bite]; yum[, this is good|my]
    heard a knock; [who is there|come in]
    saw {name2} win; [well done|good job]
    was stuck; help[ me|], please
    saw {name2} near the edge; [be careful|watch out|look out]
    wanted a game; [let's play|do you want to play with me|let's play hide and seek]
    started the race; ready, set, go
    finished counting; ready or not, here i come

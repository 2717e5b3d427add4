troubles:
  fields: [trouble, remedy]
  weight: 1.5
  tellings: |
    {when}{hero} {trouble}{so} {remedy:past}.
    {when}{hero} {trouble}{so} {remedy:past}. [that was much better|now {he} felt better|then {he} smiled].
    {when}{hero} {trouble}. {who} [wanted|needed|had|decided|went] to {remedy}.
    {hero} {remedy:past} because {he} {trouble}.
    when {name} {trouble}, {he} {remedy:past}.
    {hero} {trouble}. what could {he} do? {he} {remedy:past}.
    {hero} {trouble}. {adult} told {him} to {remedy}, and {he} did.
  facts: |
    was {very}hungry; [eat|make|get|ask for] [a sandwich|some food|a snack|some bread|something to eat|an apple|some lunch]
    had [an empty tummy|not eaten all day|a tummy that rumbled]; eat [a big dinner|some food|a bowl of soup|some toast]
    was {very}thirsty; [drink|get|ask for|pour] [some|a glass of|a cup of] [water|water|juice|milk]
    had a dry [mouth|throat] [after the long run|from the salty chips]; [drink some cold water|have a drink]
    was {very}[tired|sleepy]; [go to bed|take a nap|go to sleep|lie down to rest]
    [yawned and rubbed {his} eyes|could not keep {his} eyes open]; [climb into bed|go to sleep]
    had [tired legs|walked a long way|run for a long time]; [sit down|stop] [to rest|on a bench|for a rest]
    [was|felt] {very}cold; put on [a warm|{his}] [coat|jacket|sweater]
    [began to shiver|was shaking with cold]; [sit by the warm fire|get a blanket]
    had cold [hands|fingers]; put on {his} [mittens|gloves]
    had cold [feet|toes]; put on [warm socks|{his} slippers]
    had cold ears; [pull|put] on a [warm|wool] hat
    [was|felt] [too|very] hot; [take off {his} coat|sit in the shade|jump in the cool water|turn on the fan|open the window]
    had [dirty|sticky|muddy] hands; wash them [with soap|in the sink|with soap and water]
    was [covered in mud|very dirty|all muddy]; [take a bath|get in the tub to wash]
    was [all|dripping] wet[ after the bath| from the pool|]; [dry off with a towel|get a towel|put on dry clothes]
    [saw that it was raining|felt drops of rain|had to go out in the rain]; [open|take] {his} umbrella
    wanted to [jump in puddles|walk in the mud]; put on {his} [rain |]boots
    [could not see in the dark|came into a dark room]; turn on [the light|the lamp|a flashlight]
    [cut|scraped|hurt] {his} [knee|finger|arm]; [put a bandage on it|get a bandage]
    [was|felt] {very}[sick|ill]; [go to the doctor|stay in bed|take some medicine]
    had a [fever|bad cough|sore throat]; [take {his} medicine|see the doctor|rest in bed]
    had a [sore tooth|tooth that hurt]; [go to|see] the dentist
    had a runny nose; [blow {his} nose|get a tissue]
    had [messy|tangled] hair; [brush|comb] it
    had hair that was too long; get a haircut
    could not reach the [top shelf|high branch|jar]; [stand on a stool|climb on a chair|get a ladder]
    [lost|could not find] {his} {toy}; [look|search] for it [everywhere|{nook}]
    [was lost|did not know the way]; [look at a map|ask the way home|call for help]
    could not [lift|carry|move] the heavy [box|bag|rock]; ask [{adult} |]for help
    spilled {his} [milk|juice|water] on the [floor|table]; [wipe|clean|mop] it up[ with a cloth|]
    had a messy room; [clean it up|put {his} toys away|tidy it]
    broke {his} {toy}; [fix it with glue|ask {adult} to fix it]
    tore [the page|{his} picture|the paper]; [fix|stick] it with tape
    had a hole in {his} [sock|shirt|coat]; sew it up with a needle
    was late for [school|the bus]; [run as fast as {he} could|hurry out the door]
    had [soup|tea] that was too hot; [blow on it|wait for it to cool]
    heard a [very loud noise|loud bang]; cover {his} ears
    smelled something bad; hold {his} nose
    had the bright sun in {his} eyes; put on [sunglasses|a sun hat]
    had no one to play with; [look for a friend|ask {name2} to play]
    had nothing to do; [read a book|play a game|draw a picture]
    found the [door|gate|chest] locked; [look for|use|get] the key
    had a loose shoelace; [bend down to tie it|tie {his} shoe]
    had shoes that were too small; get [bigger|new] shoes
    had a flat tire; pump it up with air
    saw that the [flowers|plants] were dry; [water them|give them some water]
    had dirty [clothes|socks|dishes]; wash them
    had to cross the [river|stream]; [walk over the bridge|row a boat]
    had to cross the [road|street]; [look both ways|hold {adult}'s hand]
    wanted to buy a {toy}; [save {his} money|count {his} coins|go to the store]
    heard [a knock|the doorbell]; open the door
    heard the phone ring; pick it up to say hello
    had a bad dream; [call for {adult}|hug {his} teddy bear]
    had an itch; scratch it
    felt a cold wind; [close|shut] the [window|door]
    made a mistake; [try again|rub it out|say sorry]
    missed {his} grandma; [call her on the phone|write her a letter]
    did not want to wake the baby; [whisper|be very quiet|walk on tiptoe]

care:
  fields: [needy, gift]
  tellings: |
    {when}the {needy}, so {name} [gave|brought|got] it {gift}.
    the {needy}. it [needed|wanted] {gift}.
    {hero} saw that the {needy}. {he} [gave it|went to get|found] {gift}.
  facts: |
    [dog|puppy] [was hungry|stood by its empty bowl]; [a bone|some food|some meat]
    [cat|kitten] [was hungry|cried for its dinner]; [some fish|some food|a bowl of milk]
    {pet} was [thirsty|hot and thirsty]; [some water|a drink|a bowl of water]
    {pet} was [cold|shivering]; a [warm|soft] blanket
    {pet} was [muddy|dirty]; a bath
    {pet} was [tired|sleepy]; a soft bed
    {pet} was [sick|hurt]; some medicine
    [rabbit|bunny] was hungry; a carrot
    [bird|hen] was hungry; some seeds
    [horse|cow|pony] was hungry; some [hay|grass]
    baby was [hungry|crying]; [some milk|a bottle]
    [plant|flower|seed] was [dry|drooping]; [some water|water and sun]
    fire was going out; more wood
    car would not go; some gas

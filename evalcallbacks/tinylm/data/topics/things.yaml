uses:
  fields: [tool, job]
  weight: 1.3
  tellings: |
    {when}{hero} [took|got|picked up|found] [a|the|{his}] {tool} [and {job:past}|to {job}].
    {when}{hero} [wanted|needed|had] to {job}{so} [got|used|took|needed|looked for|asked for] [a|the|{his}] {tool}.
    {hero} used [a|the|{his}] {tool} to {job}.
    {hero} {job:past} with [a|the|{his}] {tool}.
    {adult} gave {name} a {tool}. {he} [{job:past}[ with it|]|used it to {job}].
    a {tool} is what you [use|need] to {job}.
  facts: |
    spoon; [eat|stir] [the|{his}] [soup|cereal|porridge]
    fork; eat [the noodles|{his} dinner|the peas]
    knife; [cut|slice] the [bread|cake|apple|cheese]
    knife; spread the [butter|jam]
    [cup|glass|straw]; drink [some|{his}] [water|milk|juice]
    [pan|pot]; cook [the eggs|dinner|some soup]
    [kettle|teapot]; [boil water for tea|pour the tea]
    oven; bake [a cake|cookies|bread|a pie]
    bowl; mix the flour and eggs
    fridge; keep the [milk|food] cold
    broom; sweep [the floor|up the dust|up the crumbs]
    [mop|cloth|sponge]; [clean|wipe] [the wet floor|up the mess|the table]
    towel; dry {his} [hands|hair|face|wet feet]
    bar of soap; wash {his} [hands|face]
    toothbrush; [brush|clean] {his} teeth
    [comb|brush]; [comb|brush] {his} hair
    mirror; [look at|see] {his} own face
    key; [open|unlock|lock] the [door|gate|box]
    [pen|pencil]; write [a letter|{his} name|a note]
    [crayon|box of crayons]; [draw|color] a picture
    [paintbrush|brush and some paint]; paint [a picture|the fence|the wall]
    pair of scissors; cut [the paper|the string|out a star]
    [pot of glue|roll of tape]; stick the [pieces|paper] together
    eraser; rub out the mistake
    book; read a story
    hammer; [hit|bang in] the nail
    [saw|axe]; [cut|chop] the wood
    [shovel|spade]; dig [a hole|in the sand|in the dirt]
    rake; [rake|pile] up the leaves
    [watering can|hose]; water the [flowers|plants|garden]
    [bucket|pail]; carry [some water|the sand]
    ladder; climb up [to the roof|high|the tree]
    [rope|string]; [tie up the boat|pull the wagon|tie a knot]
    needle and thread; sew [on a button|the dress]
    umbrella; [stay dry in|keep off] the rain
    [blanket|coat|scarf]; [keep|stay] warm
    pillow; rest {his} head
    [lamp|flashlight|candle|torch]; [see in the dark|light up the room]
    [clock|watch]; [tell|check] the time
    phone; [call|talk to] {adult}
    camera; take a [picture|photo]
    map; find the way
    [net|fishing rod]; catch a fish
    [basket|bag]; carry the [apples|food|books|eggs]
    ball; [play catch|kick a goal|play soccer]
    bat; hit the ball
    [drum|piano|guitar|flute]; [play a song|make music]
    [bell|whistle|horn]; make a loud sound
    [bike|scooter]; ride [down the street|to the park]
    boat; [sail|row] across the [lake|sea|water]
    sled; slide down the snowy hill
    pile of blocks; build a [tall tower|castle]
    helmet; keep {his} head safe
    leash; walk the dog
    tissue; [wipe|blow] {his} nose
    coin; [buy|pay for] [a treat|some candy]
    pair of glasses; see better
    ruler; [draw a straight line|measure the box]
    match; light the [candle|fire]
    telescope; look at the stars
    stamp; [send|mail] a letter

qualities:
  fields: [thing, quality]
  weight: 0.7
  tellings: |
    the {thing} [was|is] {quality}.
    {hero} [looked at|saw] the {thing}. it was {quality}.
    {hero} said, "the {thing} is {quality}."
    it was as {quality} as [the|the|a] {thing}.
  facts: |
    [sky|sea]; blue
    [grass|leaf|frog]; green
    [sun|banana|lemon|chick]; yellow
    [snow|milk|cloud]; white
    [apple|strawberry|cherry|rose|tomato|fire truck]; red
    [carrot|pumpkin]; orange
    [night|cave]; [dark|black]
    [mud|chocolate]; brown
    pig; pink
    [fire|sun|stove|oven]; hot
    [ice|snow|ice cream]; cold
    [honey|sugar|candy|cake]; sweet
    lemon; sour
    [pillow|fur|feather|blanket]; soft
    [rock|stone]; [hard|heavy]
    [elephant|whale|giant]; big
    [ant|mouse|bug|seed]; [small|tiny]
    [giraffe|tree|tower]; tall
    [snail|turtle]; slow
    [train|rocket|rabbit]; fast
    [rain|water]; wet
    [knife|thorn|needle]; sharp
    [ball|wheel|moon]; round
    [thunder|drum]; loud
    [star|sun|lamp]; bright
    glue; sticky

opposites:
  fields: [one, other]
  weight: 0.7
  tellings: |
    it was not {one}, [it was|but] {other}.
    one was {one}, and the other was {other}.
    it was not {other}. it was {one}.
  facts: |
    big; [small|little]
    hot; cold
    wet; dry
    fast; slow
    happy; sad
    old; [new|young]
    [tall|long]; short
    full; empty
    clean; dirty
    hard; soft
    loud; quiet
    good; bad
    heavy; light
    open; [shut|closed]
    high; low
    day; night

body:
  fields: [part, action]
  tellings: |
    {hero} {action:past} with {his} {part}.
    {hero} used {his} {part} to {action}.
    we {action} with our {part}.
  facts: |
    eyes; [see|look]
    ears; [hear|listen]
    nose; smell
    [mouth|tongue]; [taste|talk|eat]
    teeth; [bite|chew]
    hands; [clap|hold things|wave]
    [feet|legs]; [walk|run|kick]

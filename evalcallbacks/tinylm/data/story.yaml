# Who and what the stories are about, and the phrases that frame them. Model-written, like all of the demo corpus.
# The second child's words, and a second thing of a kind, end in 2: {name2}, {he2}, {toy2}.

children:
  - words: {child: girl, he: she, him: her, his: her}
    names: >-
      Lily, Mia, Anna, Sue, Lucy, Emma, Sara, Amy, Kate, Molly, Zoe, Ella, Rosa, Nina, Jane, Ava, Meg, Ivy, Ruby, Jill,
      Lena, Maya, Tess, Nora, Beth, Daisy, Grace, Polly, Eva, Kim, Ann, Lila, Clara, Holly, Sally, Pia,
      Aisha, Priya, Mei, Hana, Yuki, Sofia, Chloe, Alice, Olive, Hazel, Iris, June, Rose, Tara, Nia, Zara, Layla, Ada
  - words: {child: boy, he: he, him: him, his: his}
    names: >-
      Tom, Tim, Ben, Max, Sam, Jack, Leo, Finn, Bob, Joe, Dan, Noah, Omar, Ted, Luke, Jake, Eli, Owen, Ravi, Billy,
      Nick, Theo, Hugo, Paul, Fred, Ned, Gus, Toby, Pete, Carl, Henry, Ollie, Raj, Will, Josh, Milo,
      Ali, Kofi, Diego, Ivan, Ken, Oscar, Felix, Liam, Adam, Harry, Hassan, Amir, Marco, Jin, Arlo, Otto, Kai, Peter

# Drawn once a story.
things:
  toy: >-
    ball, doll, kite, drum, truck, boat, train, robot, teddy, book, hat, balloon, bike, car, puzzle, ring, bell, flag,
    shell, box, key, cup, scarf, coin, stick, rope, bag, sock, shoe, brush, stone, basket, feather, spoon
  pet: dog, cat, puppy, kitten, bunny, bird, duck, frog, mouse, pony, fox, bear, pig, goat, hen, owl, rabbit, lamb
  treat: apple, cookie, cake, pear, banana, sandwich, pie, carrot, bun, plum, peach, muffin, egg, orange, pancake
  color: red, blue, green, yellow, pink, purple, brown, white, black, orange
  adult: Mom, Dad, Grandma, Grandpa, Mommy, Daddy
  grown_up: man, woman, lady, farmer, teacher, neighbor, baker, cook, king, queen
  spot: park, garden, yard, forest, beach, farm, pond, river, hill, lake, field, store, zoo, kitchen, barn, shop
  nook: >-
    under the bed, in the box, on the shelf, behind the door, under the table, in the bag, behind the tree, on the chair,
    in the basket, under the rug, in the drawer, in the grass, by the gate, behind the sofa, in the closet

# Drawn anew each time.
phrases:
  who: ["{name}", "{he}", "{he}"]
  hero: ["{name}", "{name}", "{name}", "{name}", "the [little |]{child}"]
  when: ["", "", "", "", "", "one day, ", "[one morning|that day|the next day|later|after lunch|then|soon], "]
  very: ["", "", "", "very ", "so "]
  so: [", so {he}", ", so {he}", ". {who}", ". {who}", ". so {who}", ", and {he}", ". then {who}"]
  opening:
    - once upon a time, there was a little {child} named {name}.
    - once upon a time[,|] there [was|lived] a [little|kind|brave|happy|young] {child} [named|called] {name}. {he} [loved|liked] to play [outside|with {his} {toy}|in the {spot}|with {his} friends].
    - once upon a time, in a [small|big] [house|town|village], there lived a {child} named {name}.
    - there once was a {child} whose name was {name}. {he} had a {pet}, and {he} loved it very much.
    - long, long ago, in a land far, far away, there lived a {child} called {name}.
    - "{name} and {name2} were [best|good] friends. they [liked|loved] to play together [every day|all day long]."
    - "[one day|one sunny day|one fine morning], {name} and {name2} went to the {spot} to play."
    - it was a [sunny|warm|nice|beautiful] day. {name} was playing with {his} {color} {toy}.
    - "{name} was [three|four|five|six] years old. {he} lived with {his} mom and dad in a little house."
  ending:
    - "[and |]they [all |]lived happily ever after.[ the end.|]"
    - from that day on, {name} and {name2} were [the best of|best|good] friends.
    - at the end of the day, {name} was tired but happy. {he} went [home|to bed and fell fast asleep].
    - they had [so much|a lot of|lots of] fun[ together|], and then it was time to go home.
    - "{name} learned [a lesson|that it is good to share|to be careful|that it is important to be kind]. the end."
    - the moral of the story is to [be kind|help your friends|always tell the truth|never give up].
    - it was the best day ever. {name} could not wait to [play|come back] again.
  subject: ["{name}", "{name}", "{name}", "{he}", "{he}", "{he}", "{he}", "{other}"]
  other: ["{adult}", "{name2}", "{he2}", "the little {child}", "{his} [mom|dad|mother|father|friend|brother|sister|aunt|uncle]", "the [old |]{grown_up}", "the {pet}", "[they|the children|we|i|everyone]"]
  it: ["the {thing}", "the {thing}", "the {thing}", "{his} {thing}", "the {trait} {thing}", "{some} {thing}", "{some} {thing}", "{some} {trait} {thing}"]
  some: [a, a, a, a, some, "{name}'s", "[their|that|one|more|all the|another|my|its|two|no]"]
  verb:
    - "[saw|got|took|found|had|needed|used|wanted]"
    - "[looked for|picked up|asked for|reached for|went to|ran to|looked at|held|brought|grabbed|came to|went to get]"
    - "[liked|loved|kept|left|made|heard|noticed|watched|carried|chose|forgot|fetched|took out|thought of|walked to|was at|was in]"
  tail: ["", "", "", "", "", " [with|with|in|on|at|for|by|near|from|to|into|under] {it}", " [with|in|on|at] {it}", " {manner}"]
  manner: ["[again|at once|quickly|slowly|at last|too|all day|right away|first|next|outside|together|a lot|for a while|every day|by {him}self|carefully|instead|today|now|there]"]
  link: [", so ", ", so ", ", so ", ", and ", " and ", ", but ", " because ", " when ", " until ", ". then ", ", and soon "]
  clause:
    - "{subject} {deed:past}{tail}"
    - "{subject} {deed:past}{tail}"
    - "{subject} {deed:past}{tail}"
    - "{subject} [wanted to|had to|needed to|went to|began to|tried to|started to|decided to|could|could not|did not|would|liked to] {deed}{tail}"
    - "{subject} [was|kept|started|finished|stopped] {deed:ing}{tail}"
    - "{subject} {verb} {it}{tail}"
    - "{subject} {verb} {it} [to {deed}|and {deed:past}]"
    - "{subject} [gave|showed|brought|handed] [{him2}|{name2}] {it}"
    - "{subject} [was|felt|felt|looked|got] {very}{mood}"
    - "{subject} [was|felt] {very}{mood}"
    - "{event}"
    - "{event}{tail}"
    - "{event}"
    - "{it} [was|was|was|got|looked|felt|became] [{very}|too |still |all |]{trait}"
    - "{it} [was|lay|stood|came|went|fell|stayed] [in|on|by|near|under|next to|behind|over|out of] {it}"
    - "[there was {it}{tail}|it was time to {deed}|it was {very}{trait}]"

# How a setting is told. A line of settings/*.txt lists its {thing}s; {deed}s; {event}s; {trait}s; {mood}s.
sentences:
  - "{when}{clause}."
  - "{when}{clause}."
  - "{when}{clause}."
  - "{when}{clause}{link}{clause}."
  - "{when}{clause}{link}{clause}."
  - "{when}{clause}{link}{clause}."
  - "[when|after|because|as|before|while|as soon as|once] {clause}, {clause}."
  - "{subject} {deed:past}[ and|, then| and then|, and] {deed:past}{tail}."
  - "to {deed}, {subject} [{verb} {it}|{deed:past}]."
  - "after {deed:ing}, {clause}."
  - '"[let''s|please|you should|can we|i want to|i will|do not|we need to|you can|time to] {deed}," [said {name}|{he} said|{adult} said|said {adult}].'
  - '"[look at|where is|i need|i like|here is|give me|that is] {it}[!|,]" {subject} [said|called|cried|shouted].'

irregular_past: {
  be: was, beat: beat, begin: began, bend: bent, bite: bit, blow: blew, break: broke, bring: brought, build: built,
  buy: bought, catch: caught, come: came, cut: cut, dig: dug, do: did, draw: drew, drink: drank, drive: drove,
  eat: ate, fall: fell, feed: fed, fight: fought, find: found, fly: flew, forget: forgot, forgive: forgave,
  freeze: froze, get: got, give: gave, go: went, grow: grew, hang: hung, have: had, hear: heard, hide: hid, hit: hit,
  hold: held, keep: kept, lay: laid, leave: left, lend: lent, let: let, lie: lay, light: lit, lose: lost, make: made,
  pay: paid, put: put, read: read, ride: rode, ring: rang, run: ran, say: said, see: saw, send: sent, set: set,
  shake: shook, shine: shone, shut: shut, sing: sang, sit: sat, sleep: slept, slide: slid, speak: spoke, spend: spent,
  spin: spun, spit: spat, spread: spread, stand: stood, steal: stole, stick: stuck, sweep: swept, swim: swam,
  swing: swung, take: took, teach: taught, tell: told, think: thought, throw: threw, unwrap: unwrapped, wake: woke,
  wear: wore, win: won, wind: wound, write: wrote}

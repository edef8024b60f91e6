"""The learners (PPO, DQN and contextual bandits), and the loop that trains them."""
